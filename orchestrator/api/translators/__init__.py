"""Translates OpenAI's Responses API and Anthropic's Messages API to and from a chat completion.

The makers' packages give the types that mypy checks. They are not imported at run time, where they would cost every API
process a second and 60 MiB, and where their validation would refuse what Codex and Claude Code send.
"""
