"""Saves `llama/`, `adapter/` and `lightning.ckpt` beside this file, each by its own library. The weights are random."""

from pathlib import Path

import lightning
import peft
import torch
import transformers

HERE = Path(__file__).parent


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = torch.nn.Linear(4, 2)

    def training_step(self, batch):
        return self.model(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=4))
    llama.save_pretrained(HERE / "llama")

    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(llama, lora).save_pretrained(HERE / "adapter")
    (HERE / "adapter/README.md").unlink()  # an empty model card

    trainer = lightning.Trainer(max_epochs=2, logger=False, enable_checkpointing=False)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(4, 4)))
    trainer.save_checkpoint(HERE / "lightning.ckpt")
