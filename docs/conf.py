"""`make docs` builds the manual as a site."""

project = "Latentry"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
default_role = "code"
myst_heading_anchors = 3
autodoc_typehints = "none"
napoleon_use_ivar = True
