"""The paid edition's names."""

from surestep_onediff.missing import quantising

setup_onediff_quant = quantising("setup_onediff_quant")
load_calibration_and_quantize_pipeline = quantising("load_calibration_and_quantize_pipeline")


class QuantPipeline:
    from_pretrained = from_quantized = from_single_file = staticmethod(quantising("QuantPipeline"))
