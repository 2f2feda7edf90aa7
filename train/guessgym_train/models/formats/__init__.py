"""How each model writes its replies: reasoning, tool calls and the end of a turn.

No family of models is named here. A format is learned by rendering made-up messages through the
model's chat template, and looking at the text that the template puts around their parts.
"""
