"""Ways to spoil a model's file, and to make the trial's child die."""

import os
import shutil

from gguf import GGUFReader

# Stands in for a library that does not suit the processor. Only a child process reads it, as its `sitecustomize`.
_DYING = """
import os, signal, llama_cpp.llama_cpp as llama

load, decode, extra_kernels = llama.llama_model_load_from_file, llama.llama_decode, None
with open({log!r}, "a") as log:
    log.write("child\\n")

def loading(path, params):
    global extra_kernels
    extra_kernels = params.use_extra_bufts
    return load(path, params)

def decoding(context, batch):
    tokens = batch.n_tokens
    if {when}:
        {action}
    return decode(context, batch)

llama.llama_model_load_from_file, llama.llama_decode = loading, decoding
"""


def prepare_children(folder, monkeypatch, when="False", action="os.kill(os.getpid(), signal.SIGILL)"):
    """From now on a child does `action` in a decode `when` that holds. Returns a function that counts children."""
    (log := folder / "children").touch()
    (folder / "sitecustomize.py").write_text(_DYING.format(log=str(log), when=when, action=action))
    monkeypatch.setenv("PYTHONPATH", str(folder))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("CALLBOARD_CACHE", str(folder / "cache"))
    return lambda: len(log.read_text().split())


def copied(source, folder, name="model.gguf"):
    return shutil.copyfile(source, folder / name)


def set_value(path, key, value):
    GGUFReader(path, "r+").fields[key].parts[-1][0] = value


def repeat_a_token(path):
    tokens = GGUFReader(path, "r+").fields["tokenizer.ggml.tokens"]
    tokens.parts[tokens.data[ord("b")]][:] = tokens.parts[tokens.data[ord("a")]]


def zero(path, start, end):
    """Between these fractions of the file."""
    size = os.path.getsize(path)
    with open(path, "r+b") as file:
        file.seek(int(start * size))
        file.write(bytes(int(end * size) - int(start * size)))
