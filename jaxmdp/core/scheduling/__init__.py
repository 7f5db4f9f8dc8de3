"""How code written for a group of members runs over a batch, on each platform and mesh."""
