# The paper's short horizon, t = 40, which permits impulses.
preset: ring-published
physics: {k_inhib: 2, v_th: 0.8, alpha: 0.95, w_in: 4, w_attr: 1.5, beta: 0.2}
transition: {gate_steps: 40, tail_steps: 10, eval_window: mean, learn_window: mean, exclude_first: 0}
controller: {epsilon: 0.01, temperature: 1, wait_steps: 5}
training: {eta_trans: 0.005, walk_length: 20}
search: {allow_impulse: true}
