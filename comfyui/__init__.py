"""surestep's nodes for ComfyUI. Link or copy this folder into `custom_nodes/`."""

from .nodes import SurestepReport, SurestepVAE

NODE_CLASS_MAPPINGS = {"SurestepVAE": SurestepVAE, "SurestepReport": SurestepReport}
NODE_DISPLAY_NAME_MAPPINGS = {"SurestepVAE": "Surestep VAE", "SurestepReport": "Surestep Report"}
