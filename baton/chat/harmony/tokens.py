"""Harmony's special tokens."""

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
CALL, RETURN = REPLY_ENDS = "<|call|>", "<|return|>"
ANALYSIS = f"{CHANNEL}analysis{MESSAGE}"  # opens the reasoning

# A reply's text shows each token as one of Unicode's noncharacters. The parser can then tell it from text that only
# spells it, and no stop string matches inside it.
STAND_INS = {
    token: chr(0xFDD0 + rank) for rank, token in enumerate((START, CHANNEL, CONSTRAIN, MESSAGE, END, *REPLY_ENDS))
}
