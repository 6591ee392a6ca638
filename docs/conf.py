"""The manual as a site. Its source folder is the repository, so links work there as on GitHub."""

project = "pymc-inverse"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["README.md", "docs/*.md", "examples/notebooks/*.ipynb", "pymc_inverse/**.md"]
html_theme = "pymc_sphinx_theme"
html_title = project
# The theme's defaults would send searches and visits to PyMC's own site.
html_theme_options = {
    "logo": {"text": project},
    "use_search_override": False,
    "google_analytics_id": "",
    "navbar_start": ["navbar-logo"],
    "navbar_end": [],
    "secondary_sidebar_items": ["page-toc"],
}
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # the slow tests run the notebooks
autodoc_typehints = "none"
autodoc_member_order = "bysource"
napoleon_use_ivar = True
