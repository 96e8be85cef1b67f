"""The family `pointwise`: any formula of up to four tensors and four numbers, with broadcasting."""
