"""`zoo convert`."""

from zoo.cli.options import Convert
from zoo.convert.conversion import convert
from zoo.inference.api import parse_dtype


def run(given: Convert) -> None:
    how = given.max_shard_size, given.config, given.tp, given.overwrite, given.quantize
    print(convert(given.source, given.destination, parse_dtype(given.dtype), *how))
