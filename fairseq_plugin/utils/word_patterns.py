"""The definitions of a letter, a word and a number, as patterns for the `regex` package with its V1 flag."""

# The two script lists are the contents of a character class, without the brackets.
CJK_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}"
# Scripts with no spaces between words. U+30FC, the prolonged sound mark of kana, has the script property Common.
UNSPACED_SCRIPTS = CJK_SCRIPTS + r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー"

# A letter or a combining mark of a script that separates words with spaces.
LETTER_PATTERN = rf"[[\p{{L}}\p{{M}}]--[{UNSPACED_SCRIPTS}]]"
LETTER_OR_DIGIT_PATTERN = rf"(?:{LETTER_PATTERN}|\d)"
# One character of an unspaced script with its combining marks, or a run of letters and zero-width (non-)joiners.
WORD_PATTERN = rf"(?:[{UNSPACED_SCRIPTS}]\p{{M}}*+|{LETTER_PATTERN}++(?:[\u200c\u200d]++{LETTER_PATTERN}*+)*+)"
# Digits with decimal, time or thousands separators: 3,75 and 18h45 and 1 250.
NUMBER_PATTERN = r"\d++(?:[.,:h]\d++|[ \u00a0\u202f']\d{3}(?!\d))*+"
