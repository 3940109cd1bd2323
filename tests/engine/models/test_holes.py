"""A download that stopped leaves zeros, which have to be told from the zeros of a whole model."""

import pytest
from gguf import GGUFReader
from hypothesis import given, settings
from hypothesis import strategies as st

from callboard import ModelError
from callboard.engine.models import holes
from tests.support.damage import copied, zero
from tests.support.probes import exact_engine
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_projectors import write_tiny_projector


def check(path):
    holes.check_for_holes(path, lambda *progress: None)


@pytest.mark.anyio
@pytest.mark.parametrize("part", ["model", "draft_model", "projector"])
async def test_a_file_whose_end_is_zeros_is_refused(tiny, tmp_path, part):
    path = tmp_path / "half.gguf"
    write_tiny_projector(path, "gemma3") if part == "projector" else write_tiny_model(path, "llama")
    zero(path, 0.6, 1)
    with pytest.raises(ModelError, match=r"half\.gguf is incomplete"):
        await (exact_engine(path) if part == "model" else exact_engine(tiny(), **{part: path})).start()


@settings(max_examples=50)
@given(start=st.floats(0.02, 0.85), length=st.floats(0.15, 1), chunk=st.sampled_from([2**14, 2**22]))
def test_a_long_hole_is_found_anywhere(tiny, tmp_path_factory, start, length, chunk):
    path = copied(tiny(), tmp_path_factory.getbasetemp())
    zero(path, start, min(1, start + length))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ModelError, match="incomplete"):
        patch.setattr(holes, "_CHUNK_BYTES", chunk)
        check(path)


@settings(max_examples=50)
@given(block=st.integers(2, 600))
def test_a_missing_piece_is_found_also_inside_one_matrix(tiny, tmp_path_factory, block):
    path = copied(tiny(), tmp_path_factory.getbasetemp())
    with path.open("r+b") as file:
        file.seek(4096 * block)
        file.write(bytes(2**14))
    with pytest.raises(ModelError, match="incomplete"):
        check(path)


def test_padding_rows_and_matrices_that_are_switched_off_are_no_holes(tiny, tmp_path):
    path = copied(tiny(), tmp_path)
    tensors = GGUFReader(path, "r+").tensors
    for tensor in tensors:
        if tensor.name in ("token_embd.weight", "output.weight"):
            tensor.data[50:100] = tensor.data[200:] = 0
        elif "attn_output" in tensor.name or tensor.name.startswith(
            ("blk.1.ffn_g", "blk.1.ffn_u", "blk.1.ffn_d")
        ):
            tensor.data[:] = 0
    check(path)
    for tensor in tensors:
        tensor.data[:] = 0
    with pytest.raises(ModelError, match="incomplete"):
        check(path)
