"""Reading the pictures in a static view."""

import base64
import re


def drawings_in(html):
    """The SVG of all its images, joined."""
    sources = re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', html)
    return "".join(base64.b64decode(source).decode() for source in sources)
