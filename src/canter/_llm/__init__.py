"""The parts for language models. `canter.llm` exports them."""
