"""A folder that `onnxruntime_genai.Model` loads, made from an export's folder.

`export` finds the models, `assembly` cuts and joins them as GenAI wants them, `settings` reads the files beside them,
`config` writes GenAI's own, and `folder` keeps it all under a hidden name until it has been verified.
"""

from .folder import GenAIFolder, unfinished_folder

__all__ = ["GenAIFolder", "unfinished_folder"]
