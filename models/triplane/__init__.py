"""A ViT that turns tokens into three feature planes, and the volume renderer of Chan et al. 2022 (arXiv 2112.07945).

Axes: b batch, r rays, n samples along a ray, c channels, y and x rows and columns.
Camera, ray and compositing arithmetic is in fp32 whatever autocast is doing.
"""
