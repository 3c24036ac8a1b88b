# The paper's short horizon, t = 40, which permits impulses.
preset: snake-published
physics: {k_inhib: 1, v_th: 1.2, alpha: 0.85, w_in: 3, w_attr: 2, beta: 0.2}
transition: {gate_steps: 40, tail_steps: 10, eval_window: mean, learn_window: mean, exclude_first: 0}
controller: {epsilon: 0.01, temperature: 0.9, wait_steps: 5, sample_actions: false}
training: {eta_trans: 0.005, walk_length: 20}
search: {allow_impulse: true}
