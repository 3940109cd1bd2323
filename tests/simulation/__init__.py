"""Drives the real scheduler with a fake clock and a model of llama.cpp's memory.

python -m tests.simulation --seeds 100000 --jobs 8    # a campaign
python -m tests.simulation --seed 17                  # one seed, with a trace
"""
