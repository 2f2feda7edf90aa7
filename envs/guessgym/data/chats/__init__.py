"""Chats as people write them in files, read strictly into OpenAI's form."""
