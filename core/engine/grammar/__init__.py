"""From the form that a reply must have to the tokens that it allows, through llguidance."""
