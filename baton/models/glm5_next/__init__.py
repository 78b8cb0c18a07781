"""GLM-5.3-Flash's text model: KDA and sparse latent attention inside mHC, with no positional rotation."""
