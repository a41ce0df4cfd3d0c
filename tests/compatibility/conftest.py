collect_ignore = ["released"]  # A frozen plugin has tests of its own, which need it installed.
