# SPDX-License-Identifier: GPL-2.0
"""Sphinx's settings. Run scripts/docs, which names the Linux source in srctree."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(os.environ["srctree"], "Documentation", "sphinx")))

project = "Ferry"
extensions = ["kerneldoc", "parser_yaml"]
kerneldoc_srctree = str(Path(__file__).resolve().parent.parent)
primary_domain = "c"
highlight_language = "none"
c_id_attributes = ["__must_check", "__rcu", "__user"]
html_show_copyright = False
html_theme_options = {"page_width": "75em"}
