"""The models behind one port. `served` has the one that stays loaded. `pool` has several, which
`catalog` lists and `launcher` starts."""
