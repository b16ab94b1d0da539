name: google/bert_uncased_L-2_H-128_A-2
