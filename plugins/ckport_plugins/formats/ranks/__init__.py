"""Checkpoints that are a torch file for each rank: FSDP's, DeepSpeed's, Meta's and Megatron's."""
