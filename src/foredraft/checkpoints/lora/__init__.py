"""LoRA adapters, as PEFT and llama.cpp save them."""
