"""BERT, and RoBERTa and XLM-R, whose layers differ from its only in name."""

from zoo.policies.blocks.encoder import EncoderForm, EncoderLayer, TextEncoderPolicy
from zoo.policies.blocks.layers import LinearForm

HEADS = (
    "Model",
    "ForMaskedLM",
    "ForMultipleChoice",
    "ForQuestionAnswering",
    "ForSequenceClassification",
    "ForTokenClassification",
)


def bert_layer(family: str) -> EncoderLayer:
    return EncoderLayer(
        holders={
            "attention": f"{family}Attention",
            "attention.self": f"{family}SelfAttention",
            "attention.output": f"{family}SelfOutput",
            "intermediate": f"{family}Intermediate",
            "output": f"{family}Output",
        },
        norms_first=False,
        attention="attention.self",
        head_dim="attention_head_size",
        weights_dropout="dropout.p",
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        attention_out="attention.output.dense",
        attention_dropout="attention.output.dropout",
        attention_norm="attention.output.LayerNorm",
        mlp_in="intermediate.dense",
        activation="intermediate.intermediate_act_fn",
        mlp_out="output.dense",
        mlp_dropout="output.dropout",
        mlp_norm="output.LayerNorm",
    )


class BertForm(EncoderForm):
    block, layer = "BertLayer", bert_layer("Bert")


class RobertaForm(EncoderForm):
    block, layer = "RobertaLayer", bert_layer("Roberta")


class XLMRobertaForm(EncoderForm):
    block, layer = "XLMRobertaLayer", bert_layer("XLMRoberta")


class BertPolicy(TextEncoderPolicy):
    model_types = ("bert",)
    classes = tuple(f"Bert{head}" for head in (*HEADS, "ForNextSentencePrediction", "ForPreTraining"))
    forms = (BertForm, LinearForm)


class RobertaPolicy(TextEncoderPolicy):
    model_types = ("roberta",)
    classes = tuple(f"Roberta{head}" for head in HEADS)
    forms = (RobertaForm, LinearForm)


class XLMRobertaPolicy(TextEncoderPolicy):
    model_types = ("xlm-roberta",)
    classes = tuple(f"XLMRoberta{head}" for head in HEADS)
    forms = (XLMRobertaForm, LinearForm)
