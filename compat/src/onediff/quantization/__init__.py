"""The paid edition's names."""

from surestep_onediff.missing import paid_edition_function

setup_onediff_quant = paid_edition_function("setup_onediff_quant")
load_calibration_and_quantize_pipeline = paid_edition_function("load_calibration_and_quantize_pipeline")


class QuantPipeline:
    from_pretrained = from_quantized = from_single_file = staticmethod(paid_edition_function("QuantPipeline"))
