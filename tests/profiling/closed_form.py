"""A decoder's FLOPs from its config."""


def block_weights(config):
    width = config.hidden_size
    if config.model_type == "gpt2":
        return 4 * width**2 + 2 * width * (config.n_inner or 4 * width)
    heads = config.num_attention_heads + config.num_key_value_heads
    return 2 * width * heads * config.head_dim + 3 * width * config.intermediate_size


def block_flops(config, batch, tokens, past=0):
    return 2 * batch * tokens * (block_weights(config) + 2 * (past + tokens) * config.hidden_size)


def head_flops(config, rows):
    return 2 * rows * config.hidden_size * config.vocab_size


def forward_flops(config, batch, tokens, past=0):
    return config.num_hidden_layers * block_flops(config, batch, tokens, past) + head_flops(config, batch * tokens)
