"""Tables and paragraphs in the formats that manuscripts are written in."""
