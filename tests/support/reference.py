"""Expected values, computed by transformers 5.27.1 in float32, which shares no code with llama.cpp."""

# HuggingFaceTB/SmolLM2-135M-Instruct
CHAT_MESSAGES = [{"role": "user", "content": "What is the capital of Italy?"}]
CHAT_PROMPT = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "<|im_start|>user\nWhat is the capital of Italy?<|im_end|>\n"
    "<|im_start|>assistant\n"
)
CHAT_PROMPT_TOKENS = [
    1, 9690, 198, 2683, 359, 253, 5356, 5646, 11173, 3365, 3511, 308, 34519, 28, 7018, 411, 407, 19712,
    8182, 2, 198, 1, 4093, 198, 1780, 314, 260, 3575, 282, 7158, 47, 2, 198, 1, 520, 9531, 198,
]  # fmt: skip
GREEDY_TOKENS = [504, 3575, 282, 7158, 314, 7268, 30]
GREEDY_TEXT = "The capital of Italy is Rome."
TOKENIZED = {
    "Hello, world!": [19556, 28, 905, 17],
    "naïve café 2048 日本": [3546, 46494, 37366, 216, 34, 32, 36, 40, 17097, 241, 115, 40993],
    " two  spaces\n\nand a line": [827, 216, 5600, 198, 198, 397, 253, 1761],
}
SCORED_TEXT = "Water boils at one hundred degrees"
SCORED_TOKENS = [12615, 36411, 418, 582, 3822, 5027]
PROMPT_LOGPROBS = [None, -14.392, -7.506, -5.274, -5.699, -1.817]
# Q8_0 moves these logprobs by up to 0.29. The same conversion in float16 is within 0.005.
LOGPROB_TOLERANCE = 0.5

# sentence-transformers/all-MiniLM-L6-v2: the first 8 values of the normalised mean embedding
EMBEDDINGS = {
    "The train leaves at noon.": [-0.0042, 0.0683, 0.0199, 0.1277, 0.0552, 0.0877, -0.0054, 0.0362],
    "Bread needs flour and water.": [-0.0019, 0.0422, 0.0126, 0.0383, -0.0452, -0.0064, 0.0037, 0.0255],
}

# cross-encoder/ms-marco-MiniLM-L6-v2: raw scores, best first
RERANK_QUERY = "How many legs does a spider have?"
RERANK_SCORES = {
    "Spiders have eight legs.": 9.581,
    "A table usually has four legs.": -0.723,
    "Rain is expected on Monday.": -11.231,
}

# sentence-transformers/all-MiniLM-L6-v2, from its own tokenizer.json
WORDPIECE = {
    "오늘 날씨가 좋다": [
        101, 1463, 30011, 29992, 30017, 30022, 1456, 30006, 30022, 29998, 30019, 29991, 30006, 100, 102,
    ],
    "आज मौसम अच्छा है": [101, 1312, 29855, 100, 100, 1339, 102],
    "இன்று வானிலை": [101, 100, 1394, 29931, 29923, 29932, 29928, 29935, 102],
    "আজ আবহাওয়া ভালো": [
        101, 1348, 29894, 1348, 29904, 29913, 29914, 29888, 29907, 29914, 1369, 29914, 29909, 29917, 29914, 102,
    ],
    "İstanbul ΟΔΟΣ Café a\x0bb がぎ": [101, 9960, 1169, 29722, 29730, 29733, 7668, 11113, 1651, 30178, 102],
    "ab" * 60 + " x": [101, 100, 1060, 102],
}  # fmt: skip

# sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2: the tokens, and the first 6 values of the embedding
MULTILINGUAL = {
    "Der Zug fährt mittags ab.": (
        [0, 1310, 96309, 213272, 491, 75985, 1563, 5, 2],
        [0.081, -0.0523, 0.0185, 0.0409, 0.1297, -0.0025],
    ),
    "火车中午出发。": (
        [0, 6, 127599, 100908, 91970, 30, 2],
        [0.0669, -0.0447, 0.0214, 0.0398, 0.1092, -0.0128],
    ),
    "기차는 정오에 출발합니다": (
        [0, 7463, 6547, 769, 7063, 6308, 480, 103140, 8642, 2],
        [0.0777, 0.0134, 0.0136, 0.0205, 0.0094, -0.0165],
    ),
    "  ﬁne  Ｃafé\n\t①  🙂\u200b x ": (
        [0, 5885, 61427, 106, 3143, 1022, 2],
        [0.0098, -0.0753, 0.0216, 0.078, -0.0883, -0.0236],
    ),
}
