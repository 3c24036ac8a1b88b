# As ring-published. The wiring is all-to-all in both: only the cues and the tuned values differ.
preset: ring-published
network: {topology: snake, cues: snake}
phase_a: {k_inhib: 6, w_attr: 2}
physics: {k_inhib: 4, v_th: 1.2, alpha: 0.98, w_in: 3.5, w_attr: 2.5}
controller: {epsilon: 0.05, temperature: 1, wait_steps: 5}
search:
  k_inhib: [1, 2, 3, 4]
  v_th: [0.6, 0.8, 1, 1.2]
  alpha: [0.85, 0.9, 0.95, 0.98]
  w_in: [3, 3.5, 4, 4.5, 5]
  eta_trans: [0.005, 0.01, 0.02]
