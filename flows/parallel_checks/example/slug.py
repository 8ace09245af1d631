import re


def slugify(text, separator="-"):
    return separator.join(re.findall(r"\w+", text.lower()))
