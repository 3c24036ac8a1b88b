"""Do agents with different cores and training share a neural manifold?"""

import rayexp

found = rayexp.compare(["maze-ppo-gru", "maze-ppo-rnn", "maze-es-gru"])
for pair in found.pairs:
    print(pair.first, pair.second, pair.mean_held_out, pair.untrained)
