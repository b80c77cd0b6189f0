"""Lines on which tokenizers differ."""

import random

FRAGMENTS = [
    *("def f(x, y=2):", "    return x**y  # why", "\tif (a<=b && c!=d) {", "};", "</div>", "a/b//c", '{"k": [1.5e-3]}'),
    *("café", "cafe\u0301", "Ångström", "naïve", "ÉCOLE", "straße", "İstanbul", "Tiếng Việt", "ﬁ", "\u212b"),
    *("😀", "👩\u200d👩\u200d👧", "🇩🇪", "❤\ufe0f", "👍🏽", "\U000e0041", "\ufffd", "▁", "▁▁", "Ġ", "\x00", "\x7f"),
    *("你好，世界", "日本語のテキスト", "한국어", "𠮷", "Привет", "مرحبا", "नमस्ते", "ภาษาไทย", "שלום"),  # noqa: RUF001
    *(" ", "  ", "   ", " " * 8, " " * 37, "\t", "\t\t", "\n", "\n\n", "\r\n", " \n ", "\u00a0", "\u3000", "\u2028"),
    *("7", "42", "1234567", "3.14159", "1,000,000", "٣٤٥", "½", "x2", "2nd", "0x1F"),
    *("it's", "WE'LL", "they'Re", "'", "camelCaseWord", "HTTPServer", "The sky is blue.", "...", "?!", "-----", "<|"),
]


def varied_lines(added_tokens, count=1000):
    chance = random.Random(0)

    def piece():
        return chance.choice(added_tokens if chance.random() < 0.1 else FRAGMENTS)

    return [chance.choice(["", " "]).join(piece() for _ in range(chance.randint(1, 12))) for _ in range(count)]
