"""An option that is declared in `Generation` reaches every route, and the sampler if it has a default there."""

import msgspec
import pytest

from callboard.engine.output.sampling import SamplingSettings
from callboard.protocols.dialects.fields import Body, RequestBuilder
from callboard.protocols.dialects.options import read_generation
from callboard.protocols.requests import Complete, Generation

# The dialects differ in how these are asked for, or spell them otherwise.
OF_EACH_DIALECT = {"id", "model", "progress", "logprobs", "max_generation_time"}
VALUES = (False, True, 1, 2, "a", ["a"], [1], {1: 1.0}, {"a": 1.0})


@pytest.mark.parametrize(
    "field",
    [field for field in msgspec.structs.fields(Generation) if field.name not in OF_EACH_DIALECT],
    ids=lambda field: field.name,
)
def test_an_option_is_read_over_http_under_its_own_name(field):
    def fits(value):
        try:
            return msgspec.convert(value, field.type) != field.default
        except msgspec.ValidationError:
            return False

    value, builder = next(filter(fits, VALUES)), RequestBuilder(Complete, "id")
    read_generation(Body({field.name: value}), builder)
    assert builder.values[field.name] == value


def test_every_sampling_setting_is_an_option():
    assert set(SamplingSettings.__struct_fields__) <= set(Generation.__struct_fields__)
