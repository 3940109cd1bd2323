"""Runs before a frozen application's own code, and turns the application into our child process if it is one."""


def _run() -> None:
    import sys

    # The application's own start does not wait for these imports, so `engine/llama/child.py` has both names again.
    vars(sys)["_callboard_has_hook"] = True
    if sys.argv[1:] == ["--callboard-child"]:
        from callboard.engine.llama.child import answer_call

        answer_call()


# The application's script shares this namespace.
_run()
del _run
