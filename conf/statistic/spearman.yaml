# @package _global_
statistic: spearman
