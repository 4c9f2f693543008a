"""surestep's nodes for ComfyUI. Link or copy this folder into `custom_nodes/`."""

from .nodes import SurestepModel, SurestepReport, SurestepVAE

NODE_CLASS_MAPPINGS = {node.__name__: node for node in (SurestepVAE, SurestepModel, SurestepReport)}
NODE_DISPLAY_NAME_MAPPINGS = {name: name.replace("Surestep", "Surestep ") for name in NODE_CLASS_MAPPINGS}
