"""Render equations as MathML at build time, so that the site needs no script or network."""

import html
import re

from latex2mathml.converter import convert

_EQUATION = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def on_page_content(content, **_):
    def render(match):
        display = "block" if match[1] == "div" else "inline"
        mathml = convert(html.unescape(match[2]), display=display)
        # A bar would be spaced as a relation, though here it always means a magnitude.
        return re.sub(r"<mo(?=[^>]*>&#x0007C;)", '<mo lspace="0" rspace="0"', mathml)

    return _EQUATION.sub(render, content)
