"""Questions about images, and the library's own answer to them."""

import ctypes
import os

import numpy as np

from callboard.engine.llama import projector as projectors
from callboard.engine.llama.library import llama

from .tiny_projectors import image_part


def asking(image, question="What is this?", before="", **fields):
    return [{"role": "user", "content": [before, image_part(image, **fields), question]}]


def logprobs(reply):
    return [entry.logprob for entry in reply.choices[0].logprobs]


def by_the_library(model_path, projector_path, text, image):
    """The next token's log probabilities, from the library's own helper in a context of its own."""
    mtmd = projectors._mtmd()
    model = llama.llama_model_load_from_file(os.fsencode(model_path), llama.llama_model_default_params())
    params, vision_params = llama.llama_context_default_params(), mtmd.mtmd_context_params_default()
    params.type_k, params.type_v, params.n_ctx = 0, 0, 1024
    params.n_threads = params.n_threads_batch = vision_params.n_threads = 1
    context = llama.llama_init_from_model(model, params)
    vision = mtmd.mtmd_init_from_file(os.fsencode(projector_path), model, vision_params)
    rgb, chunks = image.tobytes(), mtmd.mtmd_input_chunks_init()
    bitmap = mtmd.mtmd_bitmap_init(*image.size, (ctypes.c_uint8 * len(rgb)).from_buffer_copy(rgb))
    prompt = mtmd.mtmd_input_text(text.encode(), len(text.encode()), False, True)
    assert mtmd.mtmd_tokenize(vision, chunks, ctypes.byref(prompt), (ctypes.c_void_p * 1)(bitmap), 1) == 0
    length = llama.llama_pos()
    assert mtmd.mtmd_helper_eval_chunks(vision, context, chunks, 0, 0, 512, True, ctypes.byref(length)) == 0
    size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    logits = np.array(llama.llama_get_logits_ith(context, -1)[:size])
    mtmd.mtmd_input_chunks_free(chunks), mtmd.mtmd_bitmap_free(bitmap), mtmd.mtmd_free(vision)
    llama.llama_free(context), llama.llama_model_free(model)
    return logits - np.logaddexp.reduce(logits), length.value
