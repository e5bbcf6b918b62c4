# @package _global_
statistic: pearson
