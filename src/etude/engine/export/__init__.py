"""Writes a trained model for use without Etude: for Transformers and PEFT, or for llama.cpp and Ollama."""
