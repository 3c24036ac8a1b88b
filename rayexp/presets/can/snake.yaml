# The ring's neurons and cues, wired along a folded line: no edge joins 9 to 0.
preset: ring
network:
  topology: snake
