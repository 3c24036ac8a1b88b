# The protocol behind the paper's Table 1 at t = 120, with the values that its megatuner chose.
protocol: published
network: {topology: ring, cues: ring, radius: null, kernel_width: null}
phase_a: {k_inhib: 8, v_th: 1.6, alpha: 0.95, w_in: 3, w_attr: 1}
physics: {k_inhib: 2, v_th: 0.8, alpha: 0.9, w_in: 3, w_attr: 1.5, w_next: 1.5, beta: 0.06}
transition:
  settle_steps: 0
  gate_steps: 120
  free_steps: 0
  tail_steps: 30
  eval_window: lateNoImpulse
  learn_window: lateNoImpulse
  exclude_first: 8
controller: {epsilon: 0.01, temperature: 0.8, wait_steps: 10}
training: {counting: true, eta_trans: 0.01, eta_out: 0.05}
search:
  k_inhib: [1, 2]
  v_th: [0.8, 1]
  alpha: [0.9, 0.95]
  w_in: [3, 4]
  w_attr: [1.5, 2, 2.5]
  w_next: null
  gate_steps: null
  eta_trans: [0.005, 0.01]
  beta: [0.06, 0.08, 0.1, 0.12, 0.15, 0.2]
  candidates: 450
  guardrail_trials: 120
  physics_trials: 240
  physics_keep: 35
  window_trials: 260
  window_seeds: 1
  controller_candidates: 120
  controller_trials: 280
