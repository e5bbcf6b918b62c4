# @package _global_
statistic: weighted_tau
