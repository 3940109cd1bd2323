"""An application that PyInstaller has frozen, with no flags, answers and shows its page."""

import os
import subprocess
import sys

import pytest

from tests.support.damage import copied, repeat_a_token

APPLICATION = """
import sys
from callboard import ModelError, SyncEngine, page

for path in sys.argv[1:]:
    try:
        with SyncEngine(path, threads=1) as engine:
            print(engine.chat([{"role": "user", "content": "Hi"}], json_schema={"const": "yes"}).text)
    except ModelError as error:
        print(error)
print("index.html" in page._read_files())
"""


@pytest.mark.slow
def test_a_frozen_application_answers_and_tries_its_models_in_a_child(tiny, tmp_path):
    (tmp_path / "app.py").write_text(APPLICATION)
    environment = {**os.environ, "PYINSTALLER_CONFIG_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "PyInstaller", "app.py"]
    built = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600
    )
    assert built.returncode == 0, built.stderr
    repeat_a_token(damaged := copied(tiny(), tmp_path))
    result = subprocess.run(
        [tmp_path / "dist/app/app", tiny(), damaged], capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, result.stderr) == (0, "")
    answer, refusal, has_page = result.stdout.splitlines()
    assert (answer, has_page) == ('"yes"', "True") and "in a trial" in refusal
