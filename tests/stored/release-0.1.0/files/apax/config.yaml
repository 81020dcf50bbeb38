callbacks:
- name: csv
checkpoints:
  base_model_checkpoint: null
  ckpt_interval: 2
  reset_layers: []
data:
  additional_properties_info: {}
  batch_size: 2
  data_path: water.traj
  directory: .
  ds_type: cached
  energy_unit: eV
  experiment: apax
  n_train: 4
  n_valid: 2
  pos_unit: Ang
  scale_method: per_element_force_rms_scale
  scale_options: {}
  shift_method: per_element_regression_shift
  shift_options:
    energy_regularisation: 1.0
  shuffle_buffer_size: 1000
  test_data_path: null
  train_data_path: null
  val_data_path: null
  valid_batch_size: 2
data_parallel: true
loss:
- atoms_exponent: 1
  loss_type: mse
  name: energy
  parameters: {}
  weight: 1.0
- atoms_exponent: 1
  loss_type: mse
  name: forces
  parameters: {}
  weight: 1.0
metrics: []
model:
  b_init: normal
  calc_stress: false
  descriptor_dtype: fp64
  emb_init: null
  n_basis: 2
  n_contr: -1
  n_radial: 2
  nn:
  - 4
  r_max: 6.0
  r_min: 0.5
  readout_dtype: fp32
  scale_shift_dtype: fp32
  use_zbl: false
n_epochs: 2
n_jitted_steps: 1
n_models: 1
optimizer:
  emb_lr: 0.0
  nn_lr: 0.0
  opt_kwargs: {}
  opt_name: adam
  sam_rho: 0.0
  scale_lr: 0.0
  shift_lr: 0.05
  transition_begin: 0
  zbl_lr: 0.0
patience: null
progress_bar:
  disable_batch_pbar: true
  disable_epoch_pbar: true
seed: 1
