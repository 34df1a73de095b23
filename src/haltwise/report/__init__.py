"""report.html: one page, without scripts or links to anything, that says whether to ship a model."""
