import pytest

import zoo
from tests.models import tiny


@pytest.mark.parametrize(
    ("function", "keyword", "advice"),
    [
        ("init_training", "learning_rate", "Did you mean 'lr'"),
        ("init_training", "gradient_checkpointing", "Did you mean 'activation_checkpointing'"),
        ("init_inference", "load_in_4bit", "Did you mean 'quantize'"),
        ("init_inference", "learning_rate", "Remove it"),
        ("init_inference", "cache_dir", "from_pretrained"),
    ],
)
def test_other_libraries_keywords_get_advice(function, keyword, advice):
    with pytest.raises(TypeError, match=advice):
        getattr(zoo, function)(tiny(), **{keyword: 1})
