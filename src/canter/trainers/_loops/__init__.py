"""The loops under the recipes: `Recipe`, then `Agent`, then on-policy, off-policy or offline."""
