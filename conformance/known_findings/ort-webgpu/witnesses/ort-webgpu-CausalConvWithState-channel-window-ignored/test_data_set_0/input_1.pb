B
past_stateJ$"®?ûº¡Ö2¡FÖ√¿