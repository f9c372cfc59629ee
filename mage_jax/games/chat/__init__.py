"""Tasks that an agent solves in a chat, with tools."""
